from rewardline.cli.app import main

main()
