from elaunch.launcher.cli import main

main()
