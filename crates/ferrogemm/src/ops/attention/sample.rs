//! A sample call of attention.

use super::{Attention, Causal};
use crate::DType::F16;
use crate::Result;
use crate::sample::{Rig, Sample};

pub(crate) const SAMPLES: &[Sample] = &[Sample::within(2e-3, "attention", causal_gqa)];

fn causal_gqa(rig: &mut Rig) -> Result<()> {
    let (query, keys) = (rig.reals(F16, &[1, 2, 150, 64])?, [1, 1, 210, 64]);
    let (key, value) = (rig.reals(F16, &keys)?, rig.reals(F16, &keys)?);
    let attention = Attention::new(query.view(), key.view(), value.view());
    rig.run::<1>(&attention.causal(Causal::BottomRight)).map(drop)
}
