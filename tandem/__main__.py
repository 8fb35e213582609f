from tandem_cli import main

main()
