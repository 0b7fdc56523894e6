from jaxvcm.cli.main import main

raise SystemExit(main())
