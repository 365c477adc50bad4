"""Every rule about tables.

Most modules are functions of a catalog transaction. Those that take an `Engine` also move bytes or wait.

| For | Read |
|---|---|
| What users type | `names`, `times`, `addressing` |
| Databases, schemas and tables | `namespace`, `lifecycle`, `settings`, `permissions`, `grants` |
| Versions | `history`, `retention`, `selection`, `restore` |
| Files in a head | `locations`, `operations`, `paths`, `unmounted`, `deferred`, `errnos` |
| Clones | `clone`, `cp`, `clone_commands`, `delta_log` |
| Landing changes at once | `publish`, `isolation`, `merge`, `gate`, `draft` |
| Looking | `reading`, `inspection`, `cost`, `status`, `reports` |
| An open volume | `engine`, `config`, `creation`, `journal`, `lease`, `mounts` |
| Garbage | `collector`, `reach` |
"""
