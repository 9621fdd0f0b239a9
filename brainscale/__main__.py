from brainscale.cli import main

main()
