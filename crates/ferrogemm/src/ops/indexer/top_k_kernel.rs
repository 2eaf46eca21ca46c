//! The kernel that picks each row's largest logits.

use super::job::StoreKind;
use super::parameters::top_k::Parameters;
use crate::jit::KernelSpec;

pub(crate) const THREADS: u32 = 1024;

/// The selection that follows the indexer's logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TopKKernel {
    pub store: StoreKind,
}

impl KernelSpec for TopKKernel {
    fn name(&self) -> String {
        format!("ferrogemm_indexer_top_k_{}", self.store.name())
    }

    fn source(&self) -> String {
        let is_paged = self.store != StoreKind::Ranged;
        let body = format!("static_assert(THREADS == {THREADS});\n    indexer_top_k<{is_paged}>");
        let source = self.store.source().declare::<Parameters>().include("indexer/top_k");
        source.finish(&self.name(), THREADS, 1, &body)
    }
}
