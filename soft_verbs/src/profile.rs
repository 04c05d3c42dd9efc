//! The device's profile, as the command left it in the environment.

use std::fmt::Display;
use std::sync::LazyLock;

use tensorlane_base::complain;
use tensorlane_base::settings::SOFT_ROCE_DEVICE;
use tensorlane_soft_roce::adapter::Profile;

/// If the variable cannot be read, there are no devices.
pub static PROFILE: LazyLock<Profile> = LazyLock::new(|| {
    let Ok(text) = std::env::var(SOFT_ROCE_DEVICE) else { return Profile::default() };
    let parsed = serde_json::from_str::<Profile>(&text).map_err(|cause| cause.to_string());
    let checked = parsed.and_then(|it| it.check().map(|()| it).map_err(|cause| cause.to_string()));
    checked.unwrap_or_else(|cause| {
        say(format_args!(
            "{SOFT_ROCE_DEVICE} is not as this version of `tensorlane soft-roce` writes it: {cause}"
        ));
        Profile { devices: 0, ..Profile::default() }
    })
});

/// Prints a line on standard error.
pub fn say(message: impl Display) {
    complain(format_args!("soft-roce: {message}"));
}

/// Prints a line about a rule that was broken, if the command was asked to.
pub fn explain(message: impl Display) {
    if PROFILE.explains {
        say(message);
    }
}
