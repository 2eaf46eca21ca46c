//! What the indexer's kernels are told at launch.

use super::job::{Scoring, Store, StoreKind};
use crate::cuda::tensor_map::TensorMap;
use crate::jit::kernel_struct;
use crate::kernel::page_list::PageList;
use crate::kernel::source::Source;
use crate::kernel::strided::Strided;

impl StoreKind {
    /// Its part of a kernel's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ranged => "ranged",
            Self::Paged => "paged",
            Self::Csr => "csr",
        }
    }

    /// The start of a kernel that includes `indexer/keys.cuh`.
    pub fn source(self) -> Source {
        Source::new().config("Table", &[], &[("IS_CSR", &(self == Self::Csr))], "")
    }
}

kernel_struct! {
    pub(crate) struct Ranges {
        /// Both by sequence and step.
        starts: Strided,
        ends: Strided,
        steps: u32,
        first_shortfall: i32,
        shortfall_step: i32,
        keys: i32,
        longest: i32,
    }
}

impl From<&Scoring> for Ranges {
    fn from(scoring: &Scoring) -> Self {
        let ranges = &scoring.ranges;
        let bounds = match scoring.store {
            Store::Matrix { bounds, .. } => bounds.map(Some),
            Store::Pages { pages, .. } => [None, pages.lengths.map(|ends| ends.transposed())],
        };
        let [starts, mut ends] = bounds.map(|side| side.map(Strided::from).unwrap_or_default());
        let mut shortfall = ranges.shortfall;
        if scoring.ids.is_some() {
            // The later rows of a tile are then the sequences after its first.
            (ends.col_bytes, shortfall) = (ends.row_bytes, None);
        }
        Self {
            starts,
            ends,
            steps: scoring.steps as u32,
            first_shortfall: shortfall.unwrap_or(0) as i32,
            shortfall_step: i32::from(shortfall.is_some()),
            keys: ranges.keys as i32,
            longest: ranges.longest as i32,
        }
    }
}

kernel_struct! {
    pub(crate) struct Pages {
        list: PageList,
        address: u64,
        step_bytes: u64,
    }
}

impl From<Store> for Pages {
    fn from(store: Store) -> Self {
        let Store::Pages { address, step_bytes, pages } = store else {
            return Self::default();
        };
        Self { list: pages.into(), address, step_bytes: step_bytes as u64 }
    }
}

pub(crate) mod logits {
    use super::*;

    kernel_struct! {
        pub(crate) struct Parameters {
            query_map: TensorMap,
            key_map: TensorMap,
            /// One block's share of the work, in units of 2^-64.
            block_fraction: u64,
            tiles: u32,
            tiles_per_sequence: u32,
            ranges: Ranges,
            pages: Pages,
            ids: Strided,
            scales: Strided,
            weights: Strided,
            out: Strided,
            rows: u32,
            cols: i32,
            heads: u32,
            /// Zero if all rows share one query.
            query_step: u32,
            is_relative: u32,
            fills: u32,
            keys_are_read_once: u32,
        }
    }
}

pub(crate) mod top_k {
    use super::*;

    kernel_struct! {
        pub(crate) struct Parameters {
            ranges: Ranges,
            pages: Pages,
            logits: Strided,
            out: Strided,
            k: u32,
            is_physical: u32,
        }
    }
}
