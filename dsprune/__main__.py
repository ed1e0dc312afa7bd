from dsprune.cli import program

program()
