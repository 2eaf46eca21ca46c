//! Sample calls of packing scales.

use super::PackScales;
use super::gpu::PackScalesKernel;
use crate::DType::F32;
use crate::Result;
use crate::sample::{Rig, Sample};

pub(crate) const SAMPLES: &[Sample] = &[Sample::exact("pack scales", |rig| {
    // Three bytes of a word are as many as the results hold exactly.
    let scales = rig.powers_of_two(F32, &[70, 3])?;
    rig.run(&PackScales::new(scales.view()))?;
    rig.run(&PackScales::new(scales.view()).repeated(2, 139)).map(drop)
})];

/// Asks for the one kernel, on the GPUs for which engines pack the scales of an FP8 product.
pub fn pack_scales_as_engines_do(rig: &mut Rig) -> Result<()> {
    let packs = rig.gpu().is_some_and(|(spec, _)| spec.capability >= (10, 0));
    rig.load(packs.then_some(PackScalesKernel))
}
