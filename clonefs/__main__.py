from clonefs.cli.main import main

main()
