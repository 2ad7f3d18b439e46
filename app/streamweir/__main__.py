from streamweir.cli import main

main()
