from callwarden.cli.main import main

main()
