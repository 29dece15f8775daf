from solorl.cli.main import main

main()
