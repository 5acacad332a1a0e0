from playwright.sync_api import expect

from tests.browser.test_explorer import SET_UP, expect_selected, explore, row

_MAGENTA_PIXELS = """(canvas) => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  let count = 0;
  for (let at = 0; at < data.length; at += 4) count += data[at] > 200 && data[at + 1] < 60 && data[at + 2] > 130;
  return count;
}"""


def inspect(notebook, values):
    notebook.run(f"{SET_UP}{values}")
    widget = explore(notebook, "{'weight': values}", "Tensors")
    row(widget, "weight").click()
    return widget.get_by_label("Inspector", exact=True)


def go_to(inspector, index):
    inspector.get_by_label("Go to an element").fill(index)
    inspector.get_by_label("Go to an element").press("Enter")


def test_lone_nans_are_named_shown_and_reached(notebook):
    inspector = inspect(notebook, "values = np.ones((3001, 1500), 'f4'); values[[1234, 3000], [777, 1]] = np.nan")
    expect(inspector.get_by_role("alert").first).to_contain_text("2 NaN, at [1234, 777], [3000, 1].")
    canvas = inspector.locator("canvas")
    notebook.page.wait_for_function(f"(canvas) => ({_MAGENTA_PIXELS})(canvas) > 30", arg=canvas.element_handle())
    for button, element in (("Go to the first", "[1234, 777] = NaN"), ("Next", "[3000, 1] = NaN")):
        inspector.get_by_role("button", name=button).click()
        expect(inspector.get_by_label("Element", exact=True)).to_have_text(element)


def test_a_stack_opens_on_its_bad_plane(notebook):
    inspector = inspect(notebook, "values = np.ones((4, 30, 40)); values[2, 7] = np.inf")
    expect(inspector).to_contain_text("40 Inf, in index 2 of axis 0 and index 7 of axis 1")
    expect(inspector).to_contain_text("[2, :, :]")


def test_going_to_an_element_shows_all_its_digits(notebook):
    inspector = inspect(notebook, "values = np.array([[123456789, 123456790], [2**62 + 1, 0]])")
    for index, text in (("0, 0", "123456789"), ("[0][-1]", "123456790"), ("1 0", str(2**62 + 1))):
        go_to(inspector, index)
        expect(inspector.get_by_label("Element", exact=True).locator("b")).to_have_text(text)
    for index, error in (("2, 0", "Axis 0 runs from 0 to 1."), ("1", "one whole number for each axis")):
        go_to(inspector, index)
        expect(inspector.get_by_role("alert")).to_contain_text(error)


def test_looking_at_a_tensor_filters_nothing(notebook):
    widget = explore(notebook, tab="Tensors")
    row(widget, "embed.weight").dblclick()
    expect(widget.get_by_label("Inspector", exact=True)).to_contain_text("50 × 8")
    assert notebook.value("len(w.selection)") == 38
    widget.get_by_role("searchbox").fill("lm_head")
    expect_selected(widget, 1)
    assert notebook.value("list(w.selection.index)") == ["lm_head.weight"]
    expect(widget.get_by_label("Inspector", exact=True)).to_be_visible()


def test_a_search_outside_the_picked_module_lets_go_of_it(notebook):
    widget = explore(notebook, tab="Tensors")
    row(widget, "328").dblclick()
    expect_selected(widget, 3)
    widget.get_by_role("searchbox").fill("/^embed/")
    widget.get_by_label("Search mode").select_option(label="Regex")
    expect(widget.locator(".chip")).to_have_text(["/^embed/"])
    assert notebook.value("list(w.selection.index)") == ["embed.weight"]


def test_a_folded_row_copies_a_real_key(notebook):
    widget = explore(notebook, "dict(sorted({f'h.{n}.w': np.ones(2) for n in range(2, 12)}.items()))", "Tensors")
    row(widget, "2–11").hover()
    widget.get_by_role("button", name="Copy the first key").click()
    assert notebook.page.evaluate("navigator.clipboard.readText()") == "h.2.w"
