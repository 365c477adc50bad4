"""Writes, appends and overwrites a table in each directory given, and prints the rows after each step."""

import json
import os
import sys

from pyspark.sql import SparkSession

spark = (
    SparkSession.builder.master("local[2]")
    .config("spark.ui.enabled", "false")
    .config("spark.driver.bindAddress", "127.0.0.1")
    .config("spark.driver.host", "127.0.0.1")
    .config("spark.sql.shuffle.partitions", "2")
    .getOrCreate()
)
STEPS = {
    "write": (0, 60, 3, "error", "static"),
    "append": (60, 90, 3, "append", "static"),
    "overwrite": (100, 160, 3, "overwrite", "static"),
    "dynamic": (200, 220, 2, "overwrite", "dynamic"),
}
for step, (start, end, partitions, mode, which) in STEPS.items():
    for path in sys.argv[1:]:
        frame = spark.range(start, end, numPartitions=2).selectExpr("id", f"id % {partitions} AS k")
        frame.write.mode(mode).option("partitionOverwriteMode", which).partitionBy("k").parquet(path)
        print(json.dumps([step, path, sorted(map(tuple, spark.read.parquet(path).collect()))]), flush=True)
    # The test looks around, and may change things, before the next step.
    sys.stdin.readline()
if os.environ.get("THEN_FAIL"):
    doomed = spark.range(0, 40, numPartitions=2).selectExpr(
        "id", "if(id < 39, id % 2, raise_error('x')) AS k"
    )
    doomed.write.mode("overwrite").partitionBy("k").parquet(sys.argv[-1])
spark.stop()
