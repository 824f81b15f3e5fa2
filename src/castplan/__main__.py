from castplan.cli.app import main

main()
