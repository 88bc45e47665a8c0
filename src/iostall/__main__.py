from iostall.cli.main import main

main()
