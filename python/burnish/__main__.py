from burnish.cli.main import main

raise SystemExit(main())
