from dynrecon.cli.app import main

main()
