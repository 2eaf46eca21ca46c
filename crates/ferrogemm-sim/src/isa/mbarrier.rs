//! The mbarrier instructions.

use super::{Decoder, Op, Type};
use crate::causality::{BarrierName, Scope};
use crate::fault::Result;
use crate::machine::context::{Address, Context};
use crate::machine::registers::Source;
use crate::machine::wait::Wait;
use crate::machine::warp::Flow;
use crate::memory::SharedAddress;
use crate::units::mbarrier::Mbarrier;

fn barrier_operand(d: &mut Decoder) -> Result<Address> {
    d.one_of(&["b64"])?;
    let space = d.space();
    d.address(space)
}

fn for_each_lane(
    barrier: Address,
    value: Source,
    update: impl Fn(&mut Context, SharedAddress, i64) -> Result<()> + Send + Sync + 'static,
) -> Result<Op> {
    Ok(Box::new(move |context| {
        let (addresses, values) = (context.addresses(barrier), context.read(value));
        for lane in context.lanes() {
            let address = context.shared_address(barrier.space, addresses[lane])?;
            update(context, address, values[lane] as i64)?;
        }
        Ok(Flow::Signal)
    }))
}

pub fn init(d: &mut Decoder) -> Result<Op> {
    for_each_lane(barrier_operand(d)?, d.source(Type::U32)?, |context, address, count| {
        let site = context.site();
        context.cluster.causality.init(site, address);
        Mbarrier::new(count)?.store(context.cluster.shared_mut(address.rank())?, address.offset())
    })
}

pub fn inval(d: &mut Decoder) -> Result<Op> {
    for_each_lane(barrier_operand(d)?, d.constant(Type::U32, 0)?, |context, address, _| {
        context.cluster.mbarrier(address)?;
        context.cluster.shared_mut(address.rank())?.poison(address.offset(), 8)
    })
}

pub fn arrive(d: &mut Decoder) -> Result<Op> {
    // The state token stays poison: the only waits that are modelled go by parity.
    d.destination()?;
    let (semantics, expects) = (d.semantics("release", Scope::Block), d.flag("expect_tx"));
    for_each_lane(
        barrier_operand(d)?,
        d.source_or(Type::U32, 1)?,
        move |context, address, value| {
            context.check_initialised(address)?;
            let site = context.site();
            context.cluster.causality.arrive(site, BarrierName::Mbarrier(address), semantics);
            let (arrivals, bytes) = if expects { (1, value) } else { (value, 0) };
            context.cluster.update_mbarrier(address, arrivals, bytes)
        },
    )
}

pub fn expect_tx(d: &mut Decoder) -> Result<Op> {
    d.ordering();
    for_each_lane(barrier_operand(d)?, d.source(Type::U32)?, |context, address, bytes| {
        context.check_initialised(address)?;
        context.cluster.update_mbarrier(address, 0, bytes)
    })
}

/// A sleep never times out here, so a wait that cannot end is reported and does not spin. A mere
/// test fails once, and sleeps if it is repeated.
pub fn wait(d: &mut Decoder, may_sleep: bool) -> Result<Op> {
    let (result, barrier, parity) = (d.destination()?, barrier_operand(d)?, d.source(Type::U32)?);
    let semantics = d.semantics("acquire", Scope::Block);
    let _time_limit = d.source_or(Type::U32, 0)?;
    Ok(Box::new(move |context| {
        let (addresses, parities) = (context.addresses(barrier), context.read(parity));
        let (site, mut passed) = (context.site(), None);
        for lane in context.lanes() {
            let address = context.shared_address(barrier.space, addresses[lane])?;
            let parity = parities[lane] & 1 == 1;
            if passed.replace((address, parity)) == Some((address, parity)) {
                continue;
            }
            if context.cluster.mbarrier(address)?.parity == parity {
                let wait = Wait::Mbarrier { address, parity };
                if may_sleep || context.warp.failed_test.replace(wait) == Some(wait) {
                    return Ok(Flow::Sleep(wait));
                }
                context.write(result, &[0; 32]);
                return Ok(Flow::Next);
            }
            context.cluster.causality.pass(site, BarrierName::Mbarrier(address), semantics);
        }
        context.warp.failed_test = None;
        context.write(result, &[1; 32]);
        Ok(Flow::Next)
    }))
}
