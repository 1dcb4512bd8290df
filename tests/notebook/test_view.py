"""Axes in physical units, colour maps and arrows."""

import html
import io
import warnings

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
from panel_driver import decoded

from stencil_nb.widgets.drawing.colours import palette
from stencil_nb.widgets.view import COLOUR_MAPS

RAMP = np.arange(15.0).reshape(3, 5)


@pytest.fixture
def view(live):
    """The viewer of a finished run, and its first frame's models."""

    def view(options, **variables):
        viewer = live(f"%%stencil -t numpy --live {options}\nfor _ in range(2): pass", **variables).viewer
        return viewer, viewer.board.frames[0]["models"]

    return view


def extent(models):
    return [models[side][end] for side in "xy" for end in ("start", "end")]


def labels(models):
    return [models[name]["axis_label"] for name in ("x_axis", "y_axis")]


@pytest.mark.parametrize(
    ("axes", "named", "edges", "drawn"),
    [
        ("y[m]=0:1 x[m]=0:2*L", ["x (m)", "y (m)"], [-0.5, 4.5, -0.25, 1.25], RAMP),
        ("x=0:1 y=0:4", ["x", "y"], [-0.25, 1.25, -0.5, 4.5], RAMP.T),
        ("z[km]=0:-1 r=across[1:-1]", ["r", "z (km)"], [0.5, 5.5, -1.25, 0.25], RAMP[::-1]),
        ("Y X", ["X", "Y"], [-0.5, 4.5, -0.5, 2.5], RAMP),
        ("y=0:1 x=across", ["x", "y"], [0.5, 5.5, -0.25, 1.25], RAMP),
    ],
)
def test_an_image_lies_at_its_coordinates(view, axes, named, edges, drawn):
    Y, X = np.indices(RAMP.shape)
    viewer, models = view(f"u --axes {axes}", u=RAMP, L=2, across=np.arange(7), X=X, Y=Y)
    assert (viewer.warning.value, labels(models), extent(models)) == ("", named, edges)
    np.testing.assert_allclose(14 * decoded(models["source"]["data"]["image"][0]), drawn, atol=1e-5)
    assert PIL.Image.open(io.BytesIO(viewer.as_gif())).height > 200


def test_slices_get_the_axes_that_they_keep(view):
    axes = "--axes x=0:3 y[m]=0:8 z=0:1"
    viewer, _ = view(f'u "u[:, 1]" "u[..., 0]" "u[1, 1]" "u.sum(0)" {axes}', u=np.ones((4, 5, 6)))
    viewer.axis.value = 1
    solid, middle, floor, line, summed, _ = viewer.board.frames
    assert solid["caption"] == "u[:, 2, :] · y = 4 m"
    assert [labels(frame["models"]) for frame in (solid, middle, floor, summed)] == [
        ["x", "z"],
        ["x", "z"],
        ["x", "y (m)"],
        ["axis 1", "axis 0"],
    ]
    assert line["models"]["x_axis"]["axis_label"] == "z"


def test_a_curve_may_have_uneven_coordinates_that_the_cell_makes(live):
    frame = live("%%stencil --live u --axes r\nr = np.array([1, 2, 8])\nu = 2 * r").viewer.board.frames[0]
    assert decoded(frame["models"]["source"]["data"]["x"]).tolist() == [1, 2, 8]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--axes y=0:H x=0:1", "--axes: 0:H raises NameError"),
        ("--axes x=0:1", "--axes names 1, and u has shape (3, 5)."),
        ("--axes y=0:u x=0:1", "u has to be one number"),
        ("--axes y=0:np.inf x=0:1", "np.inf has to be real and finite"),
        ("--axes y=0:1 x=u", "x needs coordinates that differ, along one axis"),
        ("--axes y=0:1 x=np.arange(50)", "x has 50 coordinates, where the field has 5 elements"),
        ("--axes y=0:1 x=np.arange(5)**2", "x is not evenly spaced"),
        ("--arrows u u u", "--arrows: it is not clear which way u faces"),
        ("--arrows u w", "--arrows: there is no variable named w."),
        ("--arrows u u[0]", "--arrows: u[0] has shape (5,), and u has (3, 5)."),
    ],
)
def test_a_fault_is_explained_and_the_field_is_still_drawn(view, options, message):
    viewer, models = view(f"u {options}", u=RAMP)
    assert message in html.unescape(viewer.warning.value)
    assert labels(models) == ["axis 1", "axis 0"]


def arrows(models):
    """Each one's middle, and the way from its tail to its tip."""
    x, y = (decoded(models["arrows"]["data"][side]).reshape(-1, 6) for side in "xy")
    tail, tip = (x + 1j * y)[:, :2].T
    return (tail + tip) / 2, tip - tail


@pytest.mark.parametrize("axes", ["y=-1:1 x=-2:2", "x=-2:2 y=-1:1", "y=1:-1 x=-2:2", "y=-1:1 x=-40:40"])
def test_arrows_follow_a_staggered_vortex_however_its_axes_lie(view, axes):
    ends = {axis[0]: [float(end) for end in axis[2:].split(":")] for axis in axes.split()}

    def coordinate(name, shape):
        lines = (np.linspace(*each, n) for each, n in zip(ends.values(), shape, strict=True))
        return dict(zip(ends, np.meshgrid(*lines, indexing="ij"), strict=True))[name]

    fields = {"p": np.ones((300, 320)), "u": -coordinate("y", (301, 320)), "v": coordinate("x", (300, 321))}
    middles, shafts = arrows(view(f"p --axes {axes} --arrows u v", **fields)[1])
    assert len(middles) > 200
    assert np.abs(np.angle(shafts / (1j * middles))).max() < 0.08


def test_a_slice_shows_the_components_that_lie_in_it(view):
    ones = np.ones((6, 6, 6))
    viewer, _ = view("u --arrows u 2*u 3*u", u=ones)
    for axis, expected in enumerate([1 + 2j, 1 + 3j, 2 + 3j]):
        viewer.axis.value = axis
        np.testing.assert_allclose(np.angle(arrows(viewer.board.frames[0]["models"])[1]), np.angle(expected))


@pytest.mark.parametrize(
    ("field", "axes", "components", "expected"),
    [
        ("A[:,5,:]", "x y z", "A[:,5,:] 2*A[:,5,:] 3*A[:,5,:]", {"x": 1, "z": 3}),
        ("A[:,5,:]", "x y z", "A[:,5,:] 3*A[:,5,:]", {"x": 1, "z": 3}),
        ("A[5].T", "r theta z", "A[5] 2*A[5] 3*A[5]", {"theta": 2, "z": 3}),
        ("A[:,5]", "", "A[:,5] 2*A[:,5] 3*A[:,5]", {"axis 1": 1, "axis 0": 3}),
        ("A", "lon lat z", "A 2*A 3*A", {"lat": 2, "z": 3}),
        ("A", "z lat lon", "A 2*A 3*A", {"lon": 1, "lat": 2}),
        ("A", "r theta phi", "A 2*A 3*A", {"theta": 2, "phi": 3}),
        ("A[0]", "r theta", "A[0] 2*A[0]", {"r": 1, "theta": 2}),
        ("A[0]", "z x", "A[0] 2*A[0] 3*A[0]", {"x": 1, "z": 3}),
    ],
)
def test_each_component_points_along_its_own_axis(view, field, axes, components, expected):
    entries = "--axes " * bool(axes) + " ".join(f"{name}=0:1" for name in axes.split())
    _, models = view(f"{field} {entries} --arrows {components}", A=np.ones((6, 6, 6)))
    across, up = (expected[label] for label in labels(models))
    _, shafts = arrows(models)
    assert len(shafts)
    np.testing.assert_allclose(np.angle(shafts), np.arctan2(up, across))


@pytest.mark.parametrize("field", ["X[:-20]", "X[::-2,9:]", "X.T"])
def test_arrows_keep_their_places_on_a_slice(view, field):
    X, Y = np.meshgrid(np.linspace(1, 2, 90), np.linspace(1, 2, 80), indexing="ij")
    middles, shafts = arrows(view(f"{field} --axes x=X y=Y --arrows X Y", X=X, Y=Y)[1])
    assert len(middles) > 200 and np.abs(np.angle(shafts / middles)).max() < 0.01


def test_a_component_may_be_turned_to_match_the_field(view):
    X, Y = np.meshgrid(np.linspace(1, 2, 80), np.linspace(1, 2, 80), indexing="ij")
    middles, shafts = arrows(view("X --axes x=X y=Y --arrows Y.T (3-Y)[:,::-1]", X=X, Y=Y)[1])
    assert len(middles) > 200 and np.abs(np.angle(shafts / middles)).max() < 0.01


@pytest.mark.parametrize("axes", ["x y", "x=0:11 y=0:9"])
def test_a_slice_lies_where_its_elements_do(view, axes):
    fields = "T[:-4] T[:,::-1] T[k::3,1:].T np.flipud(T)[:5] (T+0)[2:] abs(D[0][k:]) (T[1:-2]+T[:-3])/2"
    x, y = np.arange(12), np.arange(10)
    T = x[:, None] + 100.0 * y
    viewer, _ = view(f"{fields} --axes {axes}", T=T, x=x, y=y, k=3, D={0: T})
    assert not viewer.warning.value
    for plot in viewer.recording.history.moments[-1].plots:
        across, up = (
            np.sort(each.at(np.arange(each.length))) for each in (plot.placement.across, plot.placement.up)
        )
        drawn = plot.placement.upright(plot.sample.true_values())
        np.testing.assert_allclose(drawn, across + 100 * up[:, None], atol=1e-3, err_msg=plot.sample.caption)


def test_a_curve_takes_its_share_of_the_coordinates_or_its_own(view):
    r = np.arange(9.0) ** 2
    for axes in "r", "r=r[5:1:-1]":
        data = view(f"r[5:1:-1] --axes {axes}", r=r)[1]["source"]["data"]
        assert decoded(data["x"]).tolist() == decoded(data["y"]).tolist() == [25, 16, 9, 4]
    assert "evenly spaced elements" in view("r[[0,1,5]] --axes r")[0].warning.value


def test_a_fluid_at_rest_or_blown_up_has_no_arrows(view):
    for value in 0, np.nan:
        with np.errstate(all="raise"):
            viewer, models = view("u --arrows w w", u=RAMP, w=np.full_like(RAMP, value))
        assert (
            not len(arrows(models)[0]) and viewer.board.frames[0]["caption"] == "u · arrows up to 0: → w ↑ w"
        )


@pytest.fixture
def lettered(monkeypatch):
    """The texts that go into pictures, each with its font."""
    fonts, write = {}, PIL.ImageDraw.ImageDraw.text

    def spy(pen, place, text, colour, font, **keywords):
        fonts[text] = font
        write(pen, place, text, colour, font, **keywords)

    monkeypatch.setattr(PIL.ImageDraw.ImageDraw, "text", spy)
    return fonts


def test_labels_stay_as_they_were_written(view, lettered):
    _, models = view('u --axes "Δy[10³ Å m⁻¹]=0:1" "x[$$µ$$m]=0:1"', u=RAMP)
    font = lettered["Δy (10³ Å m⁻¹)"]
    shapes = [bytes(font.getmask(letter)) for letter in "Δ³Å⁻¹µ→↑\U0010ffff"]
    assert len(set(shapes)) == len(shapes) and "x ($$µ$$m)" in lettered
    label = labels(models)[0]
    assert "$$" not in label and label.replace("\N{ZERO WIDTH SPACE}", "") == "x ($$µ$$m)"


@pytest.mark.parametrize("fields", ["q", "u q"])
def test_the_saved_picture_holds_the_warnings(view, lettered, fields):
    view(f"{fields} --axes x=0:H", u=RAMP)
    assert "no variable named q" in "".join(lettered) and "0:H raises NameError" in "".join(lettered)


def test_each_field_has_its_map_and_only_a_diverging_one_is_centred(view):
    viewer, _ = view("u 1*u --cmap Viridis rdbu_r", u=RAMP - 4)

    def bars():
        bars = (frame["models"]["colour_bar"] for frame in viewer.board.frames[:2])
        return [(bar["low"], bar["high"], bar["palette"][0].lower()) for bar in bars]

    assert bars() == [(-4, 10, "#440154"), (-10, 10, "#053061")]
    viewer.colours.label = "gray"
    assert bars() == [(-4, 10, "#000000")] * 2


@pytest.mark.parametrize("name", COLOUR_MAPS[1:])
def test_a_map_runs_the_way_of_matplotlibs(name):
    colours = pytest.importorskip("matplotlib").colormaps[name](np.linspace(0, 1, 255))[:, :3]
    ours = np.array([list(bytes.fromhex(colour[1:])) for colour in palette(name)]) / 255
    assert 10 * np.abs(ours - colours).mean() < np.abs(ours[::-1] - colours).mean()


@pytest.mark.parametrize(
    "values",
    [
        [0] * 4,
        [np.nan] * 4,
        [np.nan, 1, np.inf, 2],
        [-1.7e308, 1.7e308, 0, 0],
        [0, 1e-290, 0, 0],
        1e9 + RAMP[0, :4],
    ],
)
def test_any_numbers_make_a_picture(view, values):
    options = "ψ w ψ[:1] --axes y[µm]=0:1e-9 x[m²]=0:1e12 --arrows w w"
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        viewer, _ = view(options, ψ=np.array(values), w=np.reshape(values, (2, 2)))
        assert PIL.Image.open(io.BytesIO(viewer.as_gif())).height > 400
    assert [frame["figure"] for frame in viewer.board.frames[:3]] == ["curve", "image", "curve"]
