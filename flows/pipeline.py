"""Deploy the pipeline to a Prefect work pool. The worker needs Rewardline installed and the workspace on its disk.

python flows/pipeline.py WORKSPACE --pool NAME [--cron "0 2 * * *"]
"""

import argparse
from pathlib import Path

import rewardline  # noqa: F401  (switches telemetry off before Prefect loads)
from rewardline.pipeline.flows import deployment_options, pipeline

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--pool", required=True)
    parser.add_argument("--cron")
    parser.add_argument("--timezone", default="UTC")
    args = parser.parse_args()
    options = deployment_options(args.workspace.resolve(), args.cron, args.timezone)
    pipeline.to_deployment(**options, work_pool_name=args.pool).apply()
    print(f"Deployed rewardline/{options['name']} to {args.pool}.")
