//! What every [`Pool`] must do.

use std::{sync::Arc, time::Duration};

use space_core::{Pool, Resources, Result, Size, Stock, Survey};

/// Pools of mixed sizes, bounds and demand. The same `seed` gives the same ones.
fn survey(seed: u32, budget: Size) -> Result<Survey> {
    let stock = |n: u32| {
        let pick = |choices: u32, salt: u32| (seed * 31 + n).wrapping_mul(salt) / 7 % choices;
        let memory = Size::mib(128 << pick(5, 0x9e37_79b1));
        let size = pick(5, 0x85eb_ca6b);
        let max = size + pick(9, 0xc2b2_ae35);
        let mut stock = Stock::new(Resources::new(1, memory, Size::gib(1))?, size, max);
        (stock.namespace, stock.template) = ("default".into(), format!("template-{n}"));
        stock.refill = Duration::from_millis(100) * pick(20, 0x27d4_eb2f);
        let gap = Duration::from_millis(50) * pick(40, 0x1656_67b1);
        stock.claims = (0..pick(64, 0xd3a2_646c)).rev().map(|claim| gap * claim).collect();
        Ok(stock)
    };
    Ok(Survey::new((0..seed % 7).map(stock).collect::<Result<_>>()?, budget))
}

fn cost(survey: &Survey, counts: impl IntoIterator<Item = u32>) -> u64 {
    let sizes = survey.stocks.iter().map(|stock| stock.resources.memory().as_bytes());
    sizes.zip(counts).map(|(size, count)| size * u64::from(count)).sum()
}

pub(super) async fn with_room_each_count_is_within_its_bounds(pool: Arc<dyn Pool>) -> Result<()> {
    for seed in 0..200 {
        let survey = survey(seed, Size::gib(1024))?;
        let plan = pool.plan(&survey);
        assert_eq!(plan.len(), survey.stocks.len());
        for (stock, count) in survey.stocks.iter().zip(plan) {
            assert!((stock.size..=stock.max).contains(&count), "{count} for {stock:?}");
        }
    }
    Ok(())
}

pub(super) async fn the_plan_is_within_the_budget(pool: Arc<dyn Pool>) -> Result<()> {
    for seed in 0..200 {
        let survey = survey(seed, Size::mib(u64::from(seed % 40) * 100))?;
        let plan = pool.plan(&survey);
        assert_eq!(plan.len(), survey.stocks.len());
        assert!(cost(&survey, plan) <= survey.budget.as_bytes(), "{survey:?}");
    }
    Ok(())
}

pub(super) async fn no_pool_grows_at_the_cost_of_another(pool: Arc<dyn Pool>) -> Result<()> {
    for seed in 0..200 {
        let mut survey = survey(seed, Size::bytes(0))?;
        let sizes: Vec<_> = survey.stocks.iter().map(|stock| stock.size).collect();
        survey.budget = Size::bytes(cost(&survey, sizes.clone()));
        assert_eq!(pool.plan(&survey), sizes, "{survey:?}");
    }
    Ok(())
}
