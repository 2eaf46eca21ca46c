//! The packed UE8M0 layouts of `ferrogemm.deep_gemm`.

use ferrogemm::internals::{Grouping, PackScales};
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Object, scalar};
use crate::error::Result;

/// Packs `sf` along its last axis. `groups` divides that axis if `gran_k` is given, and else the
/// rows. Its entries are ends if `alignment` is given, and else sizes.
#[pyfunction]
#[pyo3(signature = (sf, out, groups, gran_k, alignment, settings, /))]
pub fn pack_scales<'py>(
    sf: &Object<'py>,
    out: &Object<'py>,
    groups: Option<&Object<'py>>,
    gran_k: Option<&Object<'py>>,
    alignment: Option<&Object<'py>>,
    settings: &Object<'py>,
) -> Result<()> {
    Call::with(sf.py(), Some(settings), Gradients::Ignore, |call| {
        let mut pack = PackScales::new(call.tensor("sf", sf)?);
        let block = scalar("gran_k", gran_k, "a positive int")?;
        let (name, grouping) = match (block, scalar("alignment", alignment, "a positive int")?) {
            (None, ends) => ("psum_layout", Grouping::RowEnds { alignment: ends.unwrap_or(1) }),
            (Some(block), None) => ("grouped_layout", Grouping::KSizes { block }),
            (Some(block), Some(alignment)) => {
                ("grouped_layout", Grouping::KEnds { block, alignment })
            }
        };
        if let Some(entries) = call.optional(name, groups)? {
            pack = pack.grouped(grouping, entries);
        }
        let out = call.output("out", out)?;
        call.run(|stream| pack.run(stream, out))
    })
}
