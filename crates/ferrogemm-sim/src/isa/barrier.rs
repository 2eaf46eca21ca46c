//! Named barriers, the cluster barrier and fences.

use super::{Decoder, Op, Type, effect, hint, whole_warp};
use crate::causality::{BarrierName, Scope, Semantics};
use crate::fault::{Result, bail, ensure, fault};
use crate::machine::context::{Context, Space};
use crate::machine::wait::Wait;
use crate::machine::warp::Flow;

/// Tells the causality order of an arrival in this generation of the barrier.
fn arrive(context: &mut Context, name: BarrierName, generation: u64, semantics: Semantics) {
    let site = context.site();
    context.cluster.causality.catch_up(name, generation);
    context.cluster.causality.arrive(site, name, semantics);
}

/// Likewise of a wait that is over, now that the barrier is in this generation.
fn pass(context: &mut Context, name: BarrierName, generation: u64, semantics: Semantics) {
    let site = context.site();
    context.cluster.causality.catch_up(name, generation);
    context.cluster.causality.pass(site, name, semantics);
}

pub fn named(d: &mut Decoder) -> Result<Op> {
    d.flag("cta");
    d.flag("aligned");
    let waits = d.one_of(&["sync", "arrive"])? == "sync";
    let id = d.source(Type::U32)?;
    let threads = d.peek(0).map(|_| d.source(Type::U32)).transpose()?;
    whole_warp(move |context| {
        let id = context.read_uniform(id)? as usize;
        ensure!(id < 16, Undefined, "barrier {id} is not among a block's 16");
        let name = BarrierName::Named { rank: context.warp.rank, id };
        let semantics = Semantics { is_relaxed: false, scope: Scope::Block };
        if std::mem::take(&mut context.warp.is_resuming) {
            let generation = context.block().barriers[id].generation;
            pass(context, name, generation, semantics);
            return Ok(Flow::Next);
        }
        let threads = threads.map(|threads| context.read_uniform(threads)).transpose()?;
        if let Some(threads) = threads.filter(|&threads| threads == 0 || threads % 32 != 0) {
            bail!(Undefined, "a barrier for {threads} threads, which are not whole warps");
        }
        let block = context.block();
        let expected = threads.map(|threads| threads as usize / 32);
        let generation = block.barriers[id].arrive(expected, block.live_warps)?;
        arrive(context, name, generation, semantics);
        context.warp.is_resuming = waits;
        let wait = Wait::NamedBarrier { rank: context.warp.rank, id, generation };
        Ok(if waits { Flow::Sleep(wait) } else { Flow::Signal })
    })
}

pub fn cluster_arrive(d: &mut Decoder) -> Result<Op> {
    let semantics = d.semantics("release", Scope::Cluster);
    d.flag("aligned");
    whole_warp(move |context| {
        let first = context.warp.cluster_arrival.is_none();
        ensure!(first, Undefined, "a second arrival at the cluster barrier with no wait between");
        let live_warps = context.cluster.live_warps();
        let generation = context.cluster.barrier.arrive(None, live_warps)?;
        context.warp.cluster_arrival = Some(generation);
        arrive(context, BarrierName::Cluster, generation, semantics);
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
        let semantics = Semantics { is_relaxed: false, scope: Scope::Cluster };
        pass(context, BarrierName::Cluster, generation + 1, semantics);
        Ok(Flow::Next)
    })
}

pub fn fence(d: &mut Decoder) -> Result<Op> {
    let order = d.any_of(&["acquire", "release", "acq_rel", "sc"]);
    let (acquires, releases) = (order != Some("release"), order != Some("acquire"));
    let scope = d.scope().ok_or_else(|| fault!(Unsupported, "`{}` lacks a scope", d.name))?;
    let only_inits = !acquires && d.flag("mbarrier_init");
    let only_own_block = !acquires && d.flag("sync_restrict::shared::cta");
    if !releases {
        d.flag("sync_restrict::shared::cluster");
    }
    effect(move |context| {
        let (site, causality) = (context.site(), &mut context.cluster.causality);
        if acquires {
            causality.acquire_fence(site.warp, scope);
        }
        if only_inits {
            causality.init_fence(site);
        } else if releases {
            causality.release_fence(site.warp, scope, only_own_block);
        }
        Ok(())
    })
}

pub fn fence_async_proxy(d: &mut Decoder) -> Result<Op> {
    let space = d.space();
    if space == Space::Global {
        return hint();
    }
    effect(move |context| {
        let warp = context.site().warp;
        context.cluster.causality.proxy_fence(warp, space == Space::Shared);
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
