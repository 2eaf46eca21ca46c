//! The indexer's kernels. They depend on a model's sizes, never on a batch's.

pub(crate) mod logits;
pub(crate) mod parameters;
pub(crate) mod restate;
pub(crate) mod top_k;
