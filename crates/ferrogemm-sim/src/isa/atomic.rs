//! `atom` and `red`.

use super::{Decoder, Op, Symbols, Type};
use crate::causality::Use;
use crate::fault::Result;
use crate::machine::warp::Flow;
use crate::memory::{read_value, write_value};
use crate::number::{Rounding, sticky_sum};

/// Combines two extended values as `atom`, `red` and `redux` do.
pub type Combine = fn(Type, u64, u64) -> u64;

pub fn combiner(name: &str) -> Option<Combine> {
    Some(match name {
        "add" => add,
        "and" => |_, a, b| a & b,
        "or" => |_, a, b| a | b,
        "xor" => |_, a, b| a ^ b,
        "min" => |ty, a, b| ty.integer(a).min(ty.integer(b)) as u64,
        "max" => |ty, a, b| ty.integer(a).max(ty.integer(b)) as u64,
        "inc" => |_, old, limit| if old >= limit { 0 } else { old + 1 },
        "exch" => |_, _, new| new,
        _ => return None,
    })
}

fn add(ty: Type, a: u64, b: u64) -> u64 {
    let Type::Float(format, count) = ty else {
        return a.wrapping_add(b);
    };
    (0..count).map(|part| part * format.bits()).fold(0, |result, shift| {
        let sum = sticky_sum(format.decode(a >> shift), format.decode(b >> shift));
        result | format.encode(sum, Rounding::NearestEven, false) << shift
    })
}

pub fn atom(d: &mut Decoder) -> Result<Op> {
    d.ordering();
    d.flag("noftz");
    let (space, ty, combine) = (d.space(), d.ty()?, d.modifier(combiner));
    let result = if d.name == "atom" { d.destination()? } else { Symbols::SINK };
    let (address, operand) = (d.address(space)?, d.source(ty)?);
    let replacement = match combine {
        Some(_) => operand,
        None => d.one_of(&["cas"]).and_then(|_| d.source(ty))?,
    };
    d.cache_hints()?;
    Ok(Box::new(move |context| {
        let addresses = context.addresses(address);
        let (operands, replacements) = (context.read(operand), context.read(replacement));
        let mut olds = [0; 32];
        let mut changed = false;
        for lane in context.lanes() {
            let old = ty.extend(read_value(context.load(
                space,
                addresses[lane],
                ty.bytes(),
                ty.bytes(),
                lane,
            )?));
            let new = match combine {
                Some(combine) => combine(ty, old, operands[lane]),
                None if old == operands[lane] => replacements[lane],
                None => old,
            };
            if new != old {
                write_value(context.store(space, addresses[lane], ty.bytes(), lane)?, new);
                changed = true;
            }
            olds[lane] = old;
        }
        context.track(space, &addresses, context.active, ty.bytes(), Use::Atomic)?;
        context.write(result, &olds);
        Ok(if changed { Flow::Signal } else { Flow::Poll })
    }))
}
