//! The kernel that picks each row's largest logits.

use super::parameters::top_k::Parameters;
use crate::jit::KernelSpec;
use crate::kernel::source::Source;

pub(crate) const THREADS: u32 = 1024;

/// The selection that follows the indexer's logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TopKKernel {
    /// Whether the keys lie in pages.
    pub is_paged: bool,
}

impl KernelSpec for TopKKernel {
    fn name(&self) -> String {
        format!("ferrogemm_indexer_top_k_{}", if self.is_paged { "paged" } else { "ranged" })
    }

    fn source(&self) -> String {
        let body =
            format!("static_assert(THREADS == {THREADS});\n    indexer_top_k<{}>", self.is_paged);
        let source = Source::new().declare::<Parameters>().include("indexer/top_k");
        source.finish(&self.name(), THREADS, 1, &body)
    }
}
