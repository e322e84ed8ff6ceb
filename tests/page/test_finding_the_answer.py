"""A reader's jobs, on a laptop, on a phone and by keyboard."""

import pytest

from tests.page.fleet import everything, write_night

LAPTOP, PHONE = ({"viewport": {"width": w, "height": h}} for w, h in ((1366, 768), (390, 800)))


def test_the_first_screen_has_each_answer_and_who_is_fastest(visit, fleet, cli):
    tab = visit(fleet, permissions=["clipboard-read", "clipboard-write"], **LAPTOP)
    headline = tab.page.locator(".headline")
    assert tab.page.get_by_label("Job").input_value() == "AdamW step in bf16 on gpt2"
    assert headline.inner_text() == "C is 2.00× as fast as B."
    assert headline.bounding_box()["y"] < 768 - 20

    terminal = cli("show", fleet, "--select", "device=A").stdout
    advice = tab.page.locator(".card [data-section=Use] + dd p").first.inner_text()
    assert advice in " ".join(terminal.split())
    tab.page.get_by_role("button", name="Copy the code").first.click()
    tab.page.get_by_text("Copied").wait_for()
    code = tab.page.evaluate("navigator.clipboard.readText()")
    assert "torch.autocast" in code
    assert code in terminal


def test_a_ratios_dialog_names_the_device_of_each_side(visit, fleet):
    tab = visit(fleet)
    tab.page.locator(".headline button").click()
    options = tab.page.locator("dialog option").all_inner_texts()
    assert [text.partition(",")[0] for text in options] == ["C", "B"]


def test_compare_has_a_search_and_an_optimizer_filter(visit, fleet):
    tab = visit(fleet, fragment="view=compare")
    tab.page.locator("[name=optimizer]").select_option("adamw")
    tab.page.get_by_label("Case contains").fill("GPT2 bf16 hwoptim")
    assert tab.rows("Speed-up by case") == [
        ["optimizer adamw gpt2 bf16 (bf16 state) hwoptim", "1.00×", "4.00×", "8.00×"]
    ]


@pytest.mark.history
def test_on_a_phone_no_figure_is_off_to_the_side_of_its_name(visit, fleet):
    tab = visit(fleet, **PHONE)
    for view in tab.views():
        tab.go(f"view={view}")
        parts = tab.page.locator("#view :is(td, .bar-label, .bar-value, dd)")
        ends = parts.evaluate_all("all => all.map(own => own.getBoundingClientRect().right)")
        assert 0 < max(ends) <= 390, view


def test_a_few_keys_reach_a_ratio_and_the_arrows_go_on_from_it(visit, fleet):
    tab = visit(fleet, fragment="view=compare")

    def press(*keys):
        for key in keys:
            tab.page.keyboard.press(key)
        return tab.page.evaluate("document.activeElement.innerText")

    assert press("Tab") == "Skip to the figures"
    assert press("Enter", "Tab", "Tab") == "1.00×"
    assert press("ArrowRight", "ArrowDown").startswith("4.00×")
    assert press("Tab").startswith(("Show all", "Download CSV"))


def test_a_filter_reaches_the_findings_and_tables_and_keeps_the_order(visit, tmp_path):
    write_night(tmp_path, "A", everything())
    tab = visit(tmp_path, fragment="view=gemm")
    title = "gemm (cold cache unless marked warm)"
    tab.page.get_by_label("Precision").select_option("bf16")
    assert [row[1] for row in tab.rows(title)] == ["bf16"]
    assert "fp16" not in tab.text()


def test_the_order_and_show_all_outlast_a_filter_and_a_dialog(visit, fleet):
    tab = visit(fleet, fragment="view=compare")
    cases = tab.page.locator("#cases")
    cases.get_by_role("button", name="Show all").click()
    for _ in range(2):
        cases.get_by_role("button", name="case", exact=True).click()
    names = [row[0] for row in tab.rows("Speed-up by case")]
    assert len(names) > 15
    tab.page.get_by_role("radio", name="Speed", exact=True).check()
    tab.page.get_by_role("radio", name="Speed-up").check()
    cases.locator("tbody button").first.click()
    tab.page.keyboard.press("Escape")
    assert [row[0] for row in tab.rows("Speed-up by case")] == names


@pytest.mark.history
def test_dates_sort(visit, fleet):
    tab = visit(fleet, fragment="view=history")
    tab.page.get_by_text("Points as a table").click()
    for _ in range(2):
        tab.page.get_by_role("button", name="Date, UTC").click()
    dates = [row[2] for row in tab.rows("History of median_ms")]
    assert dates == sorted(dates, reverse=True) != sorted(dates)


def test_back_undoes_a_search_in_one_step_and_reopens_no_dialog(visit, fleet):
    tab = visit(fleet, fragment="view=compare")
    page = tab.page
    page.get_by_label("Case contains").press_sequentially("gpt2")
    page.locator("#cases tbody button").first.click()
    page.get_by_role("button", name="Close").click()
    page.wait_for_function("() => location.hash === '#view=compare&find=gpt2'")
    page.go_back()
    page.wait_for_function("() => location.hash === '#view=compare'")
    assert page.get_by_label("Case contains").input_value() == ""
    assert not page.locator("dialog").is_visible()
