from histograph.cli import main

raise SystemExit(main())
