//! A sample call of packing scales.

use super::PackScales;
use crate::DType::F32;
use crate::sample::Sample;

pub(crate) const SAMPLES: &[Sample] = &[Sample::exact("pack scales", |rig| {
    // Three bytes of a word are as many as the results hold exactly.
    let scales = rig.powers_of_two(F32, &[70, 3])?;
    rig.run(&PackScales::new(scales.view()))?;
    rig.run(&PackScales::new(scales.view()).repeated(2, 139)).map(drop)
})];
