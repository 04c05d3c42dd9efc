//! Parsing tensor names, and suggesting corrections for mistyped ones.

/// Splits `node:slot`. A bare `node` means its first output.
pub fn split(name: &str) -> (&str, usize) {
    let with_slot = name.rsplit_once(':').and_then(|(node, slot)| Some((node, slot.parse().ok()?)));
    with_slot.unwrap_or((name, 0))
}

/// Up to three of `names` that resemble `typed`, likeliest first.
pub fn nearest<'a>(typed: &str, names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    const MOST_EDITS: usize = 2;
    // Edit distance is quadratic in the lengths.
    const LONGEST: usize = 200;
    let typed = typed.to_lowercase();
    let distance = |name: &str| {
        let name = name.to_lowercase();
        let gap = name.len().abs_diff(typed.len());
        let comparable = gap <= MOST_EDITS && name.len() <= LONGEST;
        let edits = comparable.then(|| strsim::osa_distance(&name, &typed));
        let edits = edits.filter(|&edits| edits <= MOST_EDITS);
        // People leave off scopes, and keep the `import/` that TensorFlow adds on loading.
        edits.or_else(|| (name.contains(&typed) || typed.ends_with(&name)).then_some(gap))
    };
    let mut near: Vec<_> = names.filter_map(|name| Some((distance(name)?, name))).collect();
    near.sort_unstable();
    near.into_iter().take(3).map(|(_, name)| name).collect()
}
