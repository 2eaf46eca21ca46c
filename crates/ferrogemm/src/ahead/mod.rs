//! Compiles the kernels of a model's layers before its calls need them.
//!
//! A rehearsal notes one real call of each layer. Workers repeat it on a recorder for every token
//! count, and compile what that asks for. They never touch the driver, so they disturb no stream and
//! no graph capture. A call plans as it always does, and only finds its kernel sooner.

mod backlog;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use backlog::Backlog;
use backlog::Target;

use crate::cuda::recorder::Recorder;
use crate::op::rehearsal::rehearse;
use crate::{DeviceSpec, Result};

impl Backlog {
    /// The most tokens that a model's layers are prepared for.
    pub const MOST_TOKENS: usize = 1 << 17;

    /// Runs `calls`, under which this thread's operations only check their arguments, and queues
    /// their kernels. A layer's call stands for one token, and is repeated for up to `most_tokens`.
    ///
    /// Calls on the CPU need no kernels, unless they are to count as calls on the `stand_in`.
    pub fn rehearse<T>(
        &'static self,
        most_tokens: usize,
        stand_in: Option<DeviceSpec>,
        calls: impl FnOnce() -> T,
    ) -> Result<T> {
        let stand_in = stand_in.map(|spec| Arc::<Recorder>::default().gpu(spec));
        let (result, noted) = rehearse(stand_in, calls);
        for call in noted {
            let target = Target::of(&call.gpu);
            self.add_kernels(call.kernels, target)?;
            if let Some(layer) = call.layer {
                self.add_layer(layer, call.gpu.spec(), call.settings, target, most_tokens)?;
            }
        }
        Ok(result)
    }
}
