//! Products on the host, which reads every format as it lies.

mod dense;
mod grouped;
mod k_grouped;

use super::job::{GemmJob, Grouping};
use super::pre_pass::quantize;
use crate::op::{Job, Temporary};
use crate::{Result, Settings};

/// # Safety
/// The job must describe host memory, with an output that nothing else uses.
pub(super) unsafe fn run(job: &GemmJob, settings: Settings) -> Result<()> {
    let (mut product, mut memory) = (job.product, None);
    // SAFETY: passed on from the caller, and the quantized copy outlives the product.
    unsafe {
        if let Some(format) = job.quantizes_a {
            let allocate = |bytes| Ok(memory.insert(Temporary::new(None, bytes)?).address);
            quantize::replace_a(&mut product, format, allocate)?.run(None, settings)?;
        }
        match &job.grouping {
            Grouping::None => dense::run(&product, settings),
            Grouping::Rows(groups) => grouped::run(&product, groups, settings),
            Grouping::K(split) => k_grouped::run(&product, split, settings),
        }
    }
}
