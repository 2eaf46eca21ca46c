//! Sample calls of the embedding look-up.

use super::Embedding;
use crate::DType::BF16;
use crate::sample::Sample;

pub(crate) const SAMPLES: &[Sample] = &[Sample::exact("embedding", |rig| {
    let (tokens, table) = (rig.indices(&[5], &[6, 0, -1, 7, 3])?, rig.reals(BF16, &[7, 576])?);
    rig.run(&Embedding::new(tokens.view(), table.view())).map(drop)
})];
