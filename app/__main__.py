from gpuvigil.cli import main

main()
