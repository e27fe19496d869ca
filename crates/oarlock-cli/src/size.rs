//! Numbers of bytes as people write them.

const UNITS: [(&str, usize); 4] = [("T", 1 << 40), ("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10)];

pub fn format_bytes(bytes: usize) -> String {
    match UNITS.into_iter().find(|&(_, unit)| bytes > 0 && bytes.is_multiple_of(unit)) {
        Some((letter, unit)) => format!("{} {letter}iB", bytes / unit),
        None => format!("{bytes} B"),
    }
}

pub fn parse_bytes(text: &str) -> Result<usize, &'static str> {
    let text = text.to_ascii_uppercase();
    let text = text.trim();
    let with_unit = UNITS.into_iter().find_map(|(letter, unit)| {
        let (digits, rest) = text.split_once(letter)?;
        ["", "B", "IB"].contains(&rest).then_some((digits, unit))
    });
    let (digits, unit) = with_unit.unwrap_or((text.strip_suffix('B').unwrap_or(text), 1));
    let bytes = digits.trim().parse().ok().and_then(|count: usize| count.checked_mul(unit));
    bytes
        .filter(|&bytes| bytes > 0)
        .ok_or("give a whole number of bytes above 0, such as 64, 4M or 8G")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_they_are_printed() {
        for bytes in [1, 1000, 1 << 10, 1536, 640 << 20, 3 << 30] {
            assert_eq!(parse_bytes(&format_bytes(bytes)), Ok(bytes));
        }
        assert_eq!(parse_bytes("16k"), Ok(16384));
    }

    #[test]
    fn what_is_no_size_is_refused() {
        for text in ["", "0", "K", "-1", "1.5M", "4X", "1K1", "99999999999999G"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }
}
