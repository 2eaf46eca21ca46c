//! Branches, and the life of a thread.

use super::{Decoder, Op, Type, hint, whole_warp};
use crate::fault::{Result, ensure, fault};
use crate::machine::wait::Wait;
use crate::machine::warp::Flow;

pub fn bra(d: &mut Decoder) -> Result<Op> {
    d.flag("uni");
    let target = d.label()?;
    Ok(Box::new(move |_| Ok(Flow::Jump(target))))
}

pub fn brx(d: &mut Decoder) -> Result<Op> {
    d.flag("uni");
    let (index, table) = (d.source(Type::U32)?, d.branch_table()?);
    Ok(Box::new(move |context| {
        let indices = context.read(index);
        let targets = context.lanes().map(|lane| match table.get(indices[lane] as usize) {
            Some(&target) => Ok((target, 1 << lane)),
            None => Err(fault!(Undefined, "branch index {} is past its table", indices[lane])),
        });
        targets.collect::<Result<_>>().map(Flow::Scatter)
    }))
}

pub fn exit(_: &mut Decoder) -> Result<Op> {
    Ok(Box::new(|_| Ok(Flow::Exit)))
}

pub fn trap(_: &mut Decoder) -> Result<Op> {
    Ok(Box::new(|context| Err(fault!(Trap, "lanes {:#x} aborted the kernel", context.active))))
}

pub fn nanosleep(d: &mut Decoder) -> Result<Op> {
    d.one_of(&["u32"])?;
    d.source(Type::U32)?;
    Ok(Box::new(|_| Ok(Flow::Poll)))
}

/// The previous grid ends only when the cluster can do nothing else, which exposes every warp
/// whose accesses the wait does not hold back.
pub fn griddepcontrol(d: &mut Decoder) -> Result<Op> {
    if d.one_of(&["wait", "launch_dependents"])? != "wait" {
        return hint();
    }
    Ok(Box::new(|context| {
        Ok(if context.cluster.prior_grid_running {
            Flow::Sleep(Wait::PriorGrid)
        } else {
            Flow::Next
        })
    }))
}

pub fn setmaxnreg(d: &mut Decoder) -> Result<Op> {
    for required in [&["inc", "dec"][..], &["sync"], &["aligned"], &["u32"]] {
        d.one_of(required)?;
    }
    let count = d.immediate()? as usize;
    ensure!(
        (24..=256).contains(&count) && count.is_multiple_of(8),
        Undefined,
        "setmaxnreg of {count}"
    );
    whole_warp(move |context| {
        // The block starts with an equal share of the SM for each warp, in steps of eight registers.
        let warps = context.launch.warps_per_block();
        let pool =
            (65536 / 32 / context.launch.kernel.blocks_per_sm / warps / 8 * 8).min(256) * warps;
        let warp = context.warp.index;
        let requests = &mut context.block().register_requests;
        requests[warp] = count;
        let total: usize = requests.iter().sum();
        ensure!(
            total <= pool,
            Deadlock,
            "the warps ask for {} of the block's {} registers",
            32 * total,
            32 * pool
        );
        Ok(Flow::Next)
    })
}
