from tsquant.cli import main

main()
