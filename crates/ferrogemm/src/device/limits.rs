//! The environment variables that make a GPU act as a lesser one.

use std::env;

use crate::{DeviceSpec, Error, Result};

/// What the smallest supported cards give a block. Some kernels need all of it.
const LEAST_SHARED_KIB: u32 = 99;

impl DeviceSpec {
    /// The device as `FERROGEMM_PORTABLE`, `FERROGEMM_SM_COUNT`, `FERROGEMM_SHARED_KIB` and
    /// `FERROGEMM_CAPABILITY` leave it. None of them raises a limit.
    #[doc(hidden)]
    pub fn limited_by_environment(self) -> Result<Self> {
        self.limited_by(|name| Some(env::var_os(name)?.to_string_lossy().into_owned()))
    }

    fn limited_by(mut self, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let read = |name, expected: &str, parse: &dyn Fn(&str) -> Option<u32>| {
            let text = variable(name).filter(|text| !text.trim().is_empty());
            let refuse = |text: &str| Error::invalid(name, expected, format!("{text:?}"));
            text.map(|text| parse(text.trim()).ok_or_else(|| refuse(&text))).transpose()
        };
        let at_least = |name, least: u32| {
            let parse = |text: &str| text.parse().ok().filter(|&number| number >= least);
            read(name, &format!("a whole number from {least}"), &parse)
        };

        let switch = |text: &str| text.parse().ok().filter(|&number| number <= 1);
        self.forces_portable |= read("FERROGEMM_PORTABLE", "0 or 1", &switch)? == Some(1);
        if let Some(count) = at_least("FERROGEMM_SM_COUNT", 1)? {
            self.sm_count = self.sm_count.min(count);
        }
        if let Some(kib) = at_least("FERROGEMM_SHARED_KIB", LEAST_SHARED_KIB)? {
            self.shared_bytes_per_block = self.shared_bytes_per_block.min(kib.saturating_mul(1024));
        }
        // Later cards lack some of Hopper's instructions, so none can act as that.
        let minor = |text: &str| {
            text.strip_prefix("8.")?.parse().ok().filter(|minor| [0, 6, 9].contains(minor))
        };
        if let Some(minor) = read("FERROGEMM_CAPABILITY", "8.0, 8.6 or 8.9", &minor)? {
            self.capability = self.capability.min((8, minor));
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limited(model: &str, variables: &[(&str, &str)]) -> Result<DeviceSpec> {
        let find = |name: &str| variables.iter().find(|(short, _)| name.ends_with(short));
        DeviceSpec::named(model)?.limited_by(|name| Some(find(name)?.1.to_owned()))
    }

    #[test]
    fn limits_only_lower() {
        let all = [("PORTABLE", "1"), ("COUNT", " 48"), ("KIB", "99"), ("CAPABILITY", "8.9")];
        let DeviceSpec { forces_portable, sm_count, shared_bytes_per_block, capability, .. } =
            limited("h100", &all).unwrap();
        assert!(forces_portable);
        assert_eq!((sm_count, shared_bytes_per_block, capability), (48, 99 << 10, (8, 9)));

        let high = [("PORTABLE", ""), ("COUNT", "999"), ("KIB", "4194304"), ("CAPABILITY", "8.9")];
        assert_eq!(limited("a100", &high).unwrap(), DeviceSpec::named("a100").unwrap());
    }

    #[test]
    fn bad_values_name_their_variable() {
        for (name, value) in [
            ("PORTABLE", "yes"),
            ("PORTABLE", "2"),
            ("COUNT", "0"),
            ("COUNT", "-1"),
            ("KIB", "98"),
            ("KIB", "99KB"),
            ("CAPABILITY", "9.0"),
            ("CAPABILITY", "8.1"),
        ] {
            let message = limited("h100", &[(name, value)]).unwrap_err().to_string();
            assert!(message.contains(name) && message.contains(value), "{message}");
        }
    }
}
