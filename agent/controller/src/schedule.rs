//! The schedule of a budget, in the dialect of cron that Karpenter and a CronJob take, and in UTC.

use jiff::civil::{Date, DateTime};
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

const MONTHS: [&str; 12] =
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
const WEEKDAYS: [&str; 7] = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"];

pub struct Schedule {
    minutes: Field,
    hours: Field,
    days: Field,
    months: Field,
    weekdays: Field,
}

#[derive(Default)]
struct Field {
    values: Vec<i8>,
    /// It has a `*` or a `?` with no step.
    is_wildcard: bool,
}

impl Schedule {
    /// The error is the cause alone.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = match text.trim() {
            "@yearly" | "@annually" => "0 0 1 1 *",
            "@monthly" => "0 0 1 * *",
            "@weekly" => "0 0 * * 0",
            "@daily" | "@midnight" => "0 0 * * *",
            "@hourly" => "0 * * * *",
            fields => fields,
        };
        let [minutes, hours, days, months, weekdays] = Vec::from_iter(text.split_whitespace())[..]
        else {
            return Err("it does not have five fields".into());
        };
        Ok(Self {
            minutes: Field::parse(minutes, 0, 59, &[])?,
            hours: Field::parse(hours, 0, 23, &[])?,
            days: Field::parse(days, 1, 31, &[])?,
            months: Field::parse(months, 1, 12, &MONTHS)?,
            weekdays: Field::parse(weekdays, 0, 6, &WEEKDAYS)?,
        })
    }

    /// Whether it has fired less than `duration` ago.
    pub fn has_fired_within(&self, duration: SignedDuration, now: Timestamp) -> bool {
        let now = Offset::UTC.to_datetime(now);
        let start = now.saturating_sub(duration);
        std::iter::successors(Some(now.date()), |day| day.yesterday().ok())
            .take_while(|day| *day >= start.date())
            .filter(|day| self.fires_on(*day))
            .flat_map(|day| self.times_on(day))
            .any(|time| start < time && time <= now)
    }

    /// Where both kinds of day are restricted, either will do.
    fn fires_on(&self, day: Date) -> bool {
        let by_date = self.days.values.contains(&day.day());
        let by_weekday = self.weekdays.values.contains(&day.weekday().to_sunday_zero_offset());
        let needs_both = self.days.is_wildcard || self.weekdays.is_wildcard;
        self.months.values.contains(&day.month())
            && if needs_both { by_date && by_weekday } else { by_date || by_weekday }
    }

    fn times_on(&self, day: Date) -> impl Iterator<Item = DateTime> {
        self.hours.values.iter().flat_map(move |&hour| {
            self.minutes.values.iter().map(move |&minute| day.at(hour, minute, 0, 0))
        })
    }
}

impl Field {
    /// `names` stand for the values from `min` on.
    fn parse(text: &str, min: i8, max: i8, names: &[&str]) -> Result<Self, String> {
        let value = |word: &str| {
            let named = (min..=max).zip(names).find(|(_, name)| name.eq_ignore_ascii_case(word));
            let value = named.map(|(value, _)| value).or_else(|| word.parse().ok());
            value
                .filter(|value| (min..=max).contains(value))
                .ok_or_else(|| format!("{word:?} is not a value from {min} to {max}"))
        };
        let mut field = Self::default();
        for part in text.split(',') {
            let (range, step) = part.split_once('/').unwrap_or((part, "1"));
            let step = step.parse().ok().filter(|step: &usize| *step > 0);
            let step =
                step.ok_or_else(|| format!("the step of {part:?} is not a number above 0"))?;
            let is_any = matches!(range, "*" | "?");
            let (first, last) = match range.split_once('-') {
                _ if is_any => (min, max),
                Some((first, last)) => (value(first)?, value(last)?),
                None if part.contains('/') => (value(range)?, max),
                None => (value(range)?, value(range)?),
            };
            if first > last {
                return Err(format!("the range {range:?} runs backwards"));
            }
            field.values.extend((first..=last).step_by(step));
            field.is_wildcard |= is_any && step == 1;
        }
        field.values.sort_unstable();
        field.values.dedup();
        Ok(field)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_begins_at_each_firing_and_ends_just_before_its_duration_is_over() {
        // 1 March 2027 is a Monday.
        for (schedule, hours, time, expected) in [
            ("0 8 * * mon-fri", 10, "03-01T07:59:59", false),
            ("0 8 * * mon-fri", 10, "03-01T08:00:00", true),
            ("0 8 * * MON-FRI", 10, "03-05T17:59:59", true),
            ("0 8 * * 1-5", 10, "03-05T18:00:00", false),
            ("0 8 * * 1-5", 10, "03-06T12:00:00", false),
            ("30 22 * * 0", 4, "03-01T02:29:00", true),
            (" 0  */6 ? * * ", 1, "03-01T18:30:00", true),
            ("0 */6 * * *", 1, "03-01T19:30:00", false),
            ("0 3/10 * * *", 1, "03-01T23:30:00", true),
            ("0 0 15 * mon", 1, "03-08T00:30:00", true),
            ("0 0 2,16 * mon", 1, "03-16T00:30:00", true),
            ("0 0 */2 * mon", 1, "03-03T00:30:00", true),
            ("0 0 * * mon", 1, "03-03T00:30:00", false),
            ("0 0 20 dec *", 24 * 14, "01-02T12:00:00", true),
            ("0 0 30 feb *", 99_999, "03-01T00:00:00", false),
            ("@weekly", 25, "03-01T00:30:00", true),
            ("@monthly", 1, "03-02T00:30:00", false),
        ] {
            let now = format!("2027-{time}Z").parse().unwrap();
            let duration = SignedDuration::from_hours(hours);
            let active = Schedule::parse(schedule).unwrap().has_fired_within(duration, now);
            assert_eq!(active, expected, "{schedule} at {time}");
        }
    }

    #[test]
    fn a_bad_schedule_is_refused_with_its_part() {
        for (schedule, words) in [
            ("0 8 * *", "five fields"),
            ("60 8 * * *", "\"60\" is not a value from 0 to 59"),
            ("0 8 0 * *", "from 1 to 31"),
            ("0 8 * * monday", "\"monday\""),
            ("0 8 * * fri-mon", "backwards"),
            ("*/0 8 * * *", "step"),
            ("0, 8 * * *", "\"\""),
        ] {
            let cause = Schedule::parse(schedule).err().unwrap();
            assert!(cause.contains(words), "{schedule}: {cause}");
        }
    }
}
