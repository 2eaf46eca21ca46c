//! The general path: copying an operand into a layout that TMA can address.

use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::ops::matrices::Matrices;
use crate::{Error, Result, Settings};

pub(crate) fn repack(
    _: &Queue,
    _: Settings,
    _: Matrices,
    _: [usize; 3],
) -> Result<(Scratch<'_>, Matrices)> {
    Err(Error::Unsupported("operands must be aligned to 16 bytes".into()))
}
