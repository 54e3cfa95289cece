import sys

# Each command is imported on its own, so that a report can be made where moefuse is not built.
if sys.argv[1:2] == ["report"]:
    from . import report

    sys.exit(report.main(sys.argv[2:]))
else:
    from . import cli

    sys.exit(cli.main(sys.argv[1:]))
