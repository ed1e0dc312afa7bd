from dsprune.cli import main

main()
