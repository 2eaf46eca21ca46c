//! Named barriers, the cluster barrier and fences.

use super::{Decoder, Op, Type, effect, hint, whole_warp};
use crate::fault::{Result, bail, ensure};
use crate::machine::context::Space;
use crate::machine::wait::Wait;
use crate::machine::warp::Flow;

pub fn named(d: &mut Decoder) -> Result<Op> {
    d.flag("cta");
    d.flag("aligned");
    let waits = d.one_of(&["sync", "arrive"])? == "sync";
    let id = d.source(Type::U32)?;
    let threads = d.peek(0).map(|_| d.source(Type::U32)).transpose()?;
    whole_warp(move |context| {
        if std::mem::take(&mut context.warp.is_resuming) {
            return Ok(Flow::Next);
        }
        let id = context.read_uniform(id)? as usize;
        ensure!(id < 16, Undefined, "barrier {id} is not among a block's 16");
        let threads = threads.map(|threads| context.read_uniform(threads)).transpose()?;
        if let Some(threads) = threads.filter(|&threads| threads == 0 || threads % 32 != 0) {
            bail!(Undefined, "a barrier for {threads} threads, which are not whole warps");
        }
        let block = context.block();
        let expected = threads.map(|threads| threads as usize / 32);
        let generation = block.barriers[id].arrive(expected, block.live_warps)?;
        context.warp.is_resuming = waits;
        let wait = Wait::NamedBarrier { rank: context.warp.rank, id, generation };
        Ok(if waits { Flow::Sleep(wait) } else { Flow::Signal })
    })
}

pub fn cluster_arrive(d: &mut Decoder) -> Result<Op> {
    d.any_of(&["release", "relaxed"]);
    d.flag("aligned");
    whole_warp(|context| {
        let first = context.warp.cluster_arrival.is_none();
        ensure!(first, Undefined, "a second arrival at the cluster barrier with no wait between");
        let live_warps = context.cluster.live_warps();
        context.warp.cluster_arrival = Some(context.cluster.barrier.arrive(None, live_warps)?);
        Ok(Flow::Signal)
    })
}

pub fn cluster_wait(d: &mut Decoder) -> Result<Op> {
    d.flag("acquire");
    d.flag("aligned");
    whole_warp(|context| {
        let Some(generation) = context.warp.cluster_arrival else {
            bail!(Deadlock, "a wait at the cluster barrier with no arrival before it");
        };
        let wait = Wait::ClusterBarrier { generation };
        if !wait.is_over(context.cluster) {
            return Ok(Flow::Sleep(wait));
        }
        context.warp.cluster_arrival = None;
        Ok(Flow::Next)
    })
}

pub fn fence(d: &mut Decoder) -> Result<Op> {
    d.ordering();
    d.any_of(&["gl", "mbarrier_init"]);
    hint()
}

pub fn fence_async_proxy(d: &mut Decoder) -> Result<Op> {
    if d.space() == Space::Global {
        return hint();
    }
    effect(|context| {
        context.block().shared.fence_async_proxy();
        Ok(())
    })
}

pub fn fence_tensor_map(d: &mut Decoder) -> Result<Op> {
    if d.one_of(&["release", "acquire"])? == "acquire" {
        d.address(Space::Generic)?;
        ensure!(d.immediate()? == 128, Unsupported, "a tensor map has 128 bytes");
    }
    d.ordering();
    hint()
}
