from deployments.cli.app import main

main()
