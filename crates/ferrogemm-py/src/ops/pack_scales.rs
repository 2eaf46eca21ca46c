//! The packed UE8M0 layouts of `ferrogemm.deep_gemm`.

use ferrogemm::internals::{Grouping, PackScales};
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Object};
use crate::error::Result;
use crate::options::{Given, scalar};

/// Packs `sf` along its last axis. `groups` divides that axis if `gran_k` is given, and else the
/// rows. Its entries are ends if `alignment` is given, and else sizes. `repeated` is the height of
/// a block, and the rows to spread the blocks' scales over.
#[pyfunction]
pub fn pack_scales<'py>(
    sf: &Object<'py>,
    out: &Object<'py>,
    groups: Option<&Object<'py>>,
    gran_k: Option<&Object<'py>>,
    alignment: Option<&Object<'py>>,
    repeated: Option<(usize, usize)>,
    settings: &Object<'py>,
) -> Result<()> {
    Call::with(sf.py(), Some(settings), Gradients::Ignore, |call| {
        let pack = PackScales::new(call.tensor("sf", sf)?)
            .given(repeated, |pack, (height, rows)| pack.repeated(height, rows));
        let block = scalar("gran_k", gran_k, "a positive int")?;
        let (name, grouping) = match (block, scalar("alignment", alignment, "a positive int")?) {
            (None, ends) => ("psum_layout", Grouping::RowEnds { alignment: ends.unwrap_or(1) }),
            (Some(block), None) => ("grouped_layout", Grouping::KSizes { block }),
            (Some(block), Some(alignment)) => {
                ("grouped_layout", Grouping::KEnds { block, alignment })
            }
        };
        let pack = pack
            .given(call.optional(name, groups)?, |pack, entries| pack.grouped(grouping, entries));
        call.write(&pack, [("out", out)])
    })
}
