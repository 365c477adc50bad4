"""`purge`: finding what is to end, ending it, and erasing its copies."""
