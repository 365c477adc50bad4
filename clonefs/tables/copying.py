from clonefs.tables.cp import Copier, Operand

__all__ = ["Copier", "Operand"]
