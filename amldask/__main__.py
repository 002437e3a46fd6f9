from amldask.cli.main import main

main()
