//! Checkpoints, and the ops on strings that name them.

use super::signature::*;

pub static OPS: &[Op] = &[
    op("MergeV2Checkpoints", &[STRING, STRING], &[]),
    op("RestoreV2", &[STRING, STRING, STRING], &[Types("dtypes")]),
    op("SaveV2", &[STRING, STRING, STRING, Types("dtypes")], &[]),
    op("ShardedFilename", &[STRING, Fixed(I32), Fixed(I32)], &[STRING]),
    op("ShardedFilespec", &[STRING, Fixed(I32)], &[STRING]),
    op("StaticRegexFullMatch", &[STRING], &[Fixed(Bool)]),
    op("StringJoin", &[ListOf("N", &STRING)], &[STRING]),
];
