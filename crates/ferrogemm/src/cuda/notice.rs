//! Tells the user when the kernels have never run on a GPU like theirs.

use std::io::{self, Write};
use std::sync::Once;

use crate::device::KernelPath;
use crate::{DeviceSpec, Settings};

/// The capabilities on which the test suite has passed. `docs/gpus.md` lists them too.
const RUN_ON_HARDWARE: &[(u32, u32)] = &[(9, 0)];

fn notice(device: &DeviceSpec) -> Option<String> {
    if RUN_ON_HARDWARE.contains(&device.capability) || device.check_is_supported().is_err() {
        return None;
    }
    let (path, (major, minor)) = (KernelPath::of(device, &Settings::default()), device.capability);
    let way_out = match path {
        KernelPath::Portable => "",
        _ => " FERROGEMM_PORTABLE=1, or the setting `portable`, takes the portable ones instead.",
    };
    Some(format!(
        "the {path} kernels have not been run on sm_{major}{minor} hardware such as this {}. \
         `ferrogemm selftest` checks them against the CPU.{way_out}",
        device.name
    ))
}

/// Says it once in a process: to the program's logger, or else on standard error.
pub(super) fn give(device: &DeviceSpec) {
    static GIVEN: Once = Once::new();
    let Some(text) = notice(device) else { return };
    GIVEN.call_once(|| match log::max_level() {
        // A closed stream must not fail the call.
        log::LevelFilter::Off => drop(writeln!(io::stderr(), "ferrogemm: {text}")),
        _ => log::warn!("{text}"),
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_untried_gpus_get_a_notice_and_only_tuned_paths_a_way_out() {
        let [h200, l4, b200] = ["h200", "l4", "b200"].map(|name| DeviceSpec::named(name).unwrap());
        assert_eq!(notice(&h200), None);
        assert_eq!(notice(&DeviceSpec { capability: (7, 5), ..h200 }), None);

        let forced = DeviceSpec { forces_portable: true, ..b200.clone() };
        for (device, subject) in [(l4, "portable"), (forced, "portable"), (b200, "Blackwell")] {
            let text = notice(&device).unwrap();
            assert!(text.contains(subject) && text.contains("ferrogemm selftest"), "{text}");
            assert_eq!(text.contains("FERROGEMM_PORTABLE=1"), subject == "Blackwell");
        }
    }
}
