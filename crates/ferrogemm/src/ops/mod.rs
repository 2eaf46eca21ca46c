//! One folder for each operation. CONTRIBUTING.md walks through adding one.

use crate::sample::Sample;

/// Declares each folder, exports its public names from the crate, and lists its samples.
macro_rules! operations {
    ($($folder:ident { $($public:ident),* })*) => {
        $(pub(crate) mod $folder;)*

        pub(crate) mod public {
            $($(pub use super::$folder::$public;)*)*
        }

        /// The sample calls of every operation.
        pub fn samples() -> impl Iterator<Item = &'static Sample> {
            [$($folder::sample::SAMPLES),*].into_iter().flatten()
        }
    };
}

operations! {
    gemm { Gemm, GroupedGemm, RowGroups, KGroupedGemm, KGroups }
    linear { Linear }
    einsum { Einsum }
    gapped { GappedGemm }
    prenorm { PrenormGemm }
    sum {}
    quantize { Quantize, Block, ScaleRule, TensorScale }
    dequantize { Dequantize }
    pack_scales {}
    indexer { IndexerKeys, IndexerLogits, IndexerTopK }
    rms_norm { RmsNorm }
    activate { Activate, Activation }
    route { Route }
    sampling { Sampler }
    moe { Moe }
    sublayer {}
    attention { Attention, Causal, PagedAttention, LatentAttention }
    rope { Rope, KvCache }
    embedding { Embedding }
    delta_net { GatedDeltaNet, DeltaGates }
}
