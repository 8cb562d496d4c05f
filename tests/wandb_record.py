"""Reads an offline W&B run back. The format is private to W&B, so only this file knows it."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEAD = 32 * 1024, struct.Struct("<IHB")


class OfflineRun:
    def __init__(self, folder):
        (file,) = folder.glob("*.wandb")
        records = list(_records(file.read_bytes()))
        runs = [record.run for record in records if record.HasField("run")]
        self.id, self.project, self.entity = runs[0].run_id, runs[0].project, runs[0].entity
        self.branch, self.started = runs[0].branch_point.run, runs[0].start_time.ToNanoseconds()
        self.name, self.group, self.tags = runs[0].display_name, runs[0].run_group, list(runs[0].tags)
        self.history = [_items(record.history.item) for record in records if record.HasField("history")]
        self.config, self.summary = _items(runs[0].config.update), {}
        for record in records:
            self.config |= _items(record.config.update)
            self.summary |= _items(record.summary.update)
        metrics = [record.metric for record in records if record.HasField("metric")]
        self.axes = {metric.glob_name or metric.name: metric.step_metric for metric in metrics}
        self.files = [file.path for record in records for file in record.files.files]
        self.artifacts = [record.artifact for record in records if record.HasField("artifact")]
        self.exit_codes = [record.exit.exit_code for record in records if record.HasField("exit")]


def _items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(data):
    position, pieces = 7, b""
    while position + HEAD.size <= len(data):
        if (left := BLOCK - position % BLOCK) < HEAD.size:
            position += left
            continue
        _, length, kind = HEAD.unpack_from(data, position)
        position += HEAD.size + length
        pieces += data[position - length : position]
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""
